"""What can be fitted. A model asks for passes; it never reads."""
