apiVersion: v2
name: local-storage
description: A StorageClass of folders on the nodes
version: 1.1.0
