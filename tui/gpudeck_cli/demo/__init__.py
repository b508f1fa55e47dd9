"""A throwaway fleet: a real broker, real agents and real processes, on simulated cards."""
