{{- if and .Values.security.enabled (not .Values.security.existingSecret) }}
{{- $name := include "stepwell.name" . }}
{{- /* An upgrade keeps the existing credentials, so that the shards still accept running trainers. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (print $name "-shard")).data }}
{{- if not $data }}
{{- $authority := genCA (print $name "-ca") 3650 }}
{{- $lead := include "stepwell.leadHost" . }}
{{- $hosts := list $name (trimSuffix ".svc" $lead) $lead (print $lead ".cluster.local") (print "*." (include "stepwell.shardsDomain" .)) "localhost" }}
{{- $shard := genSignedCert $name (list "127.0.0.1") $hosts 3650 $authority }}
{{- $caller := genSignedCert "caller" nil nil 3650 $authority }}
{{- $data = dict }}
{{- range $key, $text := dict "ca.crt" $authority.Cert "tls.crt" $shard.Cert "tls.key" $shard.Key "caller.crt" $caller.Cert "caller.key" $caller.Key "token" (randAlphaNum 48) "read-token" (randAlphaNum 48) "shard-token" (randAlphaNum 48) }}
{{- $_ := set $data $key (b64enc $text) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-shard
  labels: {{- include "stepwell.labels" . | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- range $role, $token := dict "trainer" "token" "reader" "read-token" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "stepwell.labels" $ | nindent 4 }}
data:
  token: {{ get $data $token }}
  ca.crt: {{ get $data "ca.crt" }}
  tls.crt: {{ get $data "caller.crt" }}
  tls.key: {{ get $data "caller.key" }}
{{- end }}
{{- end }}
