# A TFJob as people keep one: beside its claim, with an anchor.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: models}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: flowers
  labels: {team: vision}
spec:
  runPolicy: {cleanPodPolicy: None, backoffLimit: 3, ttlSecondsAfterFinished: 60}
  tfReplicaSpecs:
    Chief: &replica
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: tensorflow
              image: example.org/flowers:3
              command: [python, -u, /app/train.py]
              args: [--epochs, 20, --rate, "1e-3", --title, "Blüten"]
              ports: [{name: tfjob-port, containerPort: 2222}]
              resources: {limits: {nvidia.com/gpu: 2}}
              volumeMounts: [{name: models, mountPath: /models}]
          volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
    Worker:
      <<: *replica
      replicas: 3
    Evaluator: *replica
