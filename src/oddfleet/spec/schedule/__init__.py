"""Pipeline schedules as data: what each device runs in which order, what that costs, and how to find a good one."""
