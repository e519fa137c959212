apiVersion: v2
name: tls-secret
version: 1.0.0
