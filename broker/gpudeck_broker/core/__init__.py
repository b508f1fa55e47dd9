"""The broker's rules, as plain functions over an in-memory `Cluster`, with no I/O and no clock.

Where to find what:

    model, cluster   the data: jobs, attempts and workers, and the record of what has changed
    presets, draft   a request with its project's and profile's settings, before it is accepted
    preflight/       whether a request is valid, and what would happen to it
    submission       accepting a request or an edit
    environments     a job's variables, as changes to a base that its owner's jobs share
    compaction       the values that specs share, to save memory; `submit_timings` is compact too
    arrays           the placeholders of an array's members
    transfers        files that go to another host: a parent's outputs, a checkpoint
    id_ranges        sets of job ids kept as ranges, for long lists of parents
    dependencies     which jobs wait for which, and what a parent's end means for them
    admission        which queued jobs the scheduler may see; `timers` has the timeouts
    timer_queue      when to look at each queued job again
    scheduler/       which job starts where, given its `shape`; `estimator/` predicts run times
    multi_node       what makes one run of a job's ranks: the start barrier, and whose end counts
    lifecycle        every state transition of a job and of its attempts
    retries          whether a job runs again after an attempt
    run_history      what an ended attempt teaches the estimator and `host_health`
    slurm_jobs       the SLURM_* variables and file names of a job from `sbatch` or `srun`
    checkpoints      keeping a job on the host that has its files
    reconcile        an agent's report and the orders that answer it, with each `assignment`
    workers          a host's state and readings; `host_health` finds the broken hosts
    card_health      the faults of cards: their events and wording
    idle             jobs that do not use their cards: flagging them, and stopping them for others
    bookings         bookings and planned maintenance, from their making to their end
    start_deadlines  keeping a job that is slow to start from running into a booking
    prefetch         assigning jobs ahead of time to the CPUs of very short jobs
    actions          cancel, hold, release, preempt, signal, and edits of running jobs
    rules            an admin's limits and lasting decisions; `edit_log` describes an edit
    accounts         the Unix account under which a person's jobs run
    busy_outsiders   the processes outside the queue that keep a card busy
    curves           a job's metrics over all its attempts
    diagnosis        the error that a job printed, a NaN loss (`nan_runs` acts on it), silence
    eta              a job's wait reason and estimated times
    recovery         rebuilding the cluster from the database
"""
