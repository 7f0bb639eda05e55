# multi_worker.py on two workers, beside the claim that keeps its backups and its model.
# ReadWriteOnce keeps the workers on one node. Use ReadWriteMany to spread them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: multi-worker}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
---
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: multi-worker
spec:
  runPolicy: {cleanPodPolicy: None, backoffLimit: 3}
  tfReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: tensorflow
              image: rerail-worker:dev
              command: [python, -u, /examples/tfjob/multi_worker.py]
              args: [--epochs, "60", --model-dir, /train/model, --backup-dir, /train/backup]
              ports: [{name: tfjob-port, containerPort: 2222}]
              volumeMounts: [{name: train, mountPath: /train}]
          volumes: [{name: train, persistentVolumeClaim: {claimName: multi-worker}}]
