"""All that knows another library."""
