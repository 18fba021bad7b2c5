"""What the system tests drive and observe dredge with."""
