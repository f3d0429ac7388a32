"""The KV cache: pages, recurrent states, prefix caching, and offloading to host memory and disk."""
