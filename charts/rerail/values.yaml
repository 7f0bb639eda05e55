image: rerail-controller:dev
imagePullSecrets: []
replicas: 2
# Serve only this namespace's jobs, with a Role in place of the ClusterRole.
watchNamespace: ""
resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 512Mi}}
nodeSelector: {}
tolerations: []
