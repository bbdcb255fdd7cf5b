# Run ./make-keys, point `images` at where you pushed the image, then `kubectl apply -k .`
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: infermux

resources:
  - kubernetes/namespace.yaml
  - kubernetes/storage.yaml
  - kubernetes/deployment.yaml
  - kubernetes/service.yaml

images:
  - name: infermux
    newName: registry.example.org/infermux
    newTag: cpu

configMapGenerator:
  - name: infermux
    files: [config.toml=config/cpu.toml]
    # Under one name, an edit reaches the running pod, which reloads it and keeps its models.
    options:
      disableNameSuffixHash: true

secretGenerator:
  - name: infermux
    envs: [.env]
