"""What a worker records of each try of an item, so that the kernel can check it, and apply or undo it."""
