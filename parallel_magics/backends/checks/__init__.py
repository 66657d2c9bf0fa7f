"""The kernel's checks of what a try has used: files, shared data and random generators. And what they teach a job."""
