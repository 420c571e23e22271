"""What the tools in this folder share."""
