apiVersion: v1
kind: Service
metadata:
  name: infermux
  labels:
    app.kubernetes.io/name: infermux
spec:
  selector:
    app.kubernetes.io/name: infermux
  ports:
    - name: http
      port: 8080
      targetPort: http
