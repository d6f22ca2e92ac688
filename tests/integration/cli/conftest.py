from tests.integration.client.mock_gateway import gateway

__all__ = ["gateway"]
