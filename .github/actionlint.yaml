self-hosted-runner:
  labels: [ampere, ada, hopper, one-gpu, several-gpus]
