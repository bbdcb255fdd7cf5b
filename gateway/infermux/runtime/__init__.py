"""What engines are built from: threads, processes, clients of servers, and snapshots."""
