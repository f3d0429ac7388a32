# serve run cluster.yaml; see docs/cluster.md.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1  # any other address needs a key, or no_auth: true in args
  port: 8000

applications:
  - name: batching
    import_path: batching.cluster.app:build
    args:  # the server's flags, with underscores; a change here restarts the replicas
      stream_interval: 0.1
      # registry: /mnt/shared/batching/registry.json
      # key_file: /mnt/shared/batching/keys.json
    deployments:
      - name: api
        num_replicas: 1
        user_config:  # changes live
          models:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            # - {model_id: support, model_source: s3://models/support-awq, max_seq_len: 8192}

      - name: engine
        ray_actor_options: {num_cpus: 1, num_gpus: 1}  # without a GPU, num_gpus: 0
        autoscaling_config:
          min_replicas: 0
          initial_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 32
          upscale_delay_s: 10
          downscale_delay_s: 300

      - name: trainer  # runs only while files or fine-tuning jobs are in use; never more than one
        ray_actor_options: {num_cpus: 1, num_gpus: 1}
        autoscaling_config: {min_replicas: 0, max_replicas: 1, downscale_delay_s: 60}
