"""Records what each attempt at an item uses and changes, so that the kernel can check it, and apply or undo it."""
