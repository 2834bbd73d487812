"""Reading threads from the store alone: their status, searches, audit trails and recovery."""
