"""The Python API.

All logic is written once, as coroutines that wait only through a `ClientTransport`. `AsyncClient`
supplies one that suspends. `Client` supplies one that blocks, so each coroutine finishes in a
single step and needs no event loop.
"""
