"""The gateway: the client socket. It validates and routes requests, and decides nothing else."""
