"""The running broker: everything between the HTTP API, the core's rules and the store.

Start with `writer`, through which every change to the cluster goes, and `broker`, which builds
the other parts.

    who may call        auth (where a token is checked), job_tokens, privacy
    changing jobs       submissions, idempotency, actions, revisions
    reading             queries, timeline, arrays, records, views, forecasts, stream, logs, wakeups
    workers             agents, sessions, agent_requests, transfers, hosts, telemetry
    for a shared lab    bookings, notify_targets, outside_use
    interactive work    tunnels, idle_shells
    jobs' output        job_metrics, log_pacing
    running the broker  settings, leadership, maintenance, metrics, notify, garbage_collection
    sharing its time    pass_pacing, background_queue
"""
