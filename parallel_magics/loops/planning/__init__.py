"""From that analysis to a plan, its programs and its explanation. It runs nothing."""
