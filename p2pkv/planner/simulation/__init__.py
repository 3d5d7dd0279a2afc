"""The real step loop, scheduler, router and balancer on a simulated clock. Steps only take time."""
