"""Takes out of a loop's body the first of its three stages: reading, counting and drawing.

The kernel runs that stage for each item before it sends it. What the stage has found goes with the item, and the rest
of the body assigns it, so that to the splitter a counter is a temporary like any other.
"""
