"""Jobs on Cloud TPUs: ship the code, ask for queued resources, supervise and release them."""
