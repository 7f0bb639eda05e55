apiVersion: rerail.dev/v1alpha1
kind: TrainingJob
metadata: {name: example}
spec:
  workers: 2
  image: rerail-worker:dev
  script: /examples/digits.py
  args: [--epochs, "200"]
  checkpoint: {claimName: training, keepHistory: 10}
