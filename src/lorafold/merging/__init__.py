"""Plans what each tensor of a base becomes under adapters, and computes it tile by tile."""
