apiVersion: v2
name: rerail
description: Fault-tolerant, bit-exact Keras training on Kubernetes
version: 0.1.0
appVersion: 0.1.0
