"""What has changed: watches over objects, and the patches that the notebook has made to libraries."""
