"""What tasks share: machine locks, the queue, rate limits, orphan cleanup and the turn history."""
