"""What the verbs return. A result holds no training rows."""
