apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: infermux
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
