"""One file for each library whose objects need care, or whose private parts we touch.

None of them imports its library until an object of that library turns up.
"""
