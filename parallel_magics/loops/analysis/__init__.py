"""Analysis of a loop's syntax and the notebook's variables, to find what must stay in the kernel. Nothing is run."""
