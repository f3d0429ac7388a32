"""One device's buffers, graphs and sampler: a StepPlan in, a StepResult out."""
