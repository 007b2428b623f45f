"""The algorithm. Nothing here touches a file or prints."""
