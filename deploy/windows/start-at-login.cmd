@echo off
rem Has the gateway start, in a minimised window, whenever you log in. It needs no administrator.
setlocal
set "key=HKCU\Software\Microsoft\Windows\CurrentVersion\Run"
if /i "%~1"=="off" goto off
if not exist "%~1" goto usage
set "config=%~f1"
for %%p in ("%~dp0..\..\.venv\Scripts\infermux.exe") do set "program=%%~fp"
if exist "%program%" goto add
set "program="
for %%p in (infermux.exe) do set "program=%%~$PATH:p"
if not defined program goto missing

:add
rem The paths go in only once the line has been parsed, since they may have an ampersand.
setlocal enabledelayedexpansion
reg add "%key%" /v infermux /f /d "cmd /c start \"infermux\" /min \"!program!\" serve --config \"!config!\""
exit /b %errorlevel%

:off
reg delete "%key%" /v infermux /f
exit /b %errorlevel%

:missing
echo infermux is not installed. Run "run serve" once, or put it on PATH.
exit /b 1

:usage
echo Give it a config file, or "off".
exit /b 2
