"""Turns the analysis of a loop into a plan, the plan's compiled code and its explanation. Nothing is run."""
