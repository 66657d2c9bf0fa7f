"""Prints the kernel's peak memory in MB after a stream of the given number of items."""

import resource
import sys

import parallel_magics as pm

count = int(sys.argv[1])
assert sum(pm.imap(lambda x: x + 1, (x for x in range(count)), workers=2)) == count * (count + 1) // 2
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
