"""The interfaces between layers, and the few services that every layer shares."""
