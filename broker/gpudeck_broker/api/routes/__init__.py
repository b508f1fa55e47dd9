"""Every route, by subject."""

from gpudeck_broker.api.routes import agents, blobs, history, jobs, logs, service, tokens, workers

ENDPOINTS = [
    endpoint
    for subject in (jobs, logs, workers, history, blobs, tokens, service, agents)
    for endpoint in subject.route
]
