"""`%%parallel --background`: runs a cell while the notebook stays free, with the results of running in order."""
