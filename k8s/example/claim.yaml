# ReadWriteOnce binds on any cluster, and keeps the workers on one node. Use ReadWriteMany to spread them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: training}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
