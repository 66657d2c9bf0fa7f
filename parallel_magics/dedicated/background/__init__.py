"""`%%parallel --background`: the notebook stays free, and its cells still give what they would in their order."""
