apiVersion: v2
name: coredns
description: Cluster DNS
version: 1.1.0
