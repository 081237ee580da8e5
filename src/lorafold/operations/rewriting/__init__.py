"""What convert, extract and combine share: changes of weights, written in a chosen dialect."""
