"""The kernel's checks of the files, shared data and random generators that items have used in workers.

What a failed check reveals is remembered for the job's next run.
"""
