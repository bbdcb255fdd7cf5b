apiVersion: apps/v1
kind: Deployment
metadata:
  name: infermux
spec:
  # A gateway owns its devices, so a new pod cannot start beside the old one.
  replicas: 1
  strategy:
    type: Recreate
  # A first start downloads the preloaded models.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app.kubernetes.io/name: infermux
  template:
    metadata:
      labels:
        app.kubernetes.io/name: infermux
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than `server.drain_timeout`.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: infermux
          image: infermux
          args: [serve, --host, 0.0.0.0, --config, /etc/infermux/config.toml]
          envFrom:
            - secretRef:
                name: infermux
          ports:
            - name: http
              containerPort: 8080
          resources:
            requests:
              cpu: "2"
            limits:
              # The CPU's budget is 75% of this. For the cuda image, add `nvidia.com/gpu: 1`.
              memory: 12Gi
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 90
          # /health answers during a download or a load, and /ready only after the preloads.
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /etc/infermux, readOnly: true }
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: config
          configMap: { name: infermux }
        - name: data
          persistentVolumeClaim: { claimName: infermux }
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: { medium: Memory }
