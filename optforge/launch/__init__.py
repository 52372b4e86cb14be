"""Takes a job from the command line to its ranks.

cli.py reads the arguments (arguments.py) and lets Hydra compose each job. `run_job` checks the job, starts and
supervises its ranks, and reports. Each rank calls `run_rank`, which runs the job's task from tasks/.
"""
