"""What a loop's syntax and the notebook's variables say: which variables are carried, and why. It runs nothing."""
