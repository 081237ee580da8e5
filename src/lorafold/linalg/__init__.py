"""Pure tensor math."""
