"""The shapes that travel between broker, agents and clients."""
